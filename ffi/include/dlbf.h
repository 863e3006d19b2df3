! dlb.h, for Fortran in fixed or free form. A string ends with
! c_null_char, and a mask is the c_loc of a cpu_set_t's 128 bytes.
! SPDX-License-Identifier: MIT OR Apache-2.0
      include 'dlbf-errors.h'
      integer, parameter :: DLB_COLOR_AUTO = 1, DLB_COLOR_ALWAYS = 2
      integer, parameter :: DLB_BARRIER_LEWI_OFF = 0,                   &
     &    DLB_BARRIER_LEWI_ON = 1, DLB_BARRIER_LEWI_RUNTIME = 2

! Each has its own interface: gfortran 12 forgets VALUE in a shared one.
      interface
        function dlb_finalize() bind(c, name='DLB_Finalize')
          use iso_c_binding
          integer(c_int) :: dlb_finalize
        end function
        function dlb_enable() bind(c, name='DLB_Enable')
          use iso_c_binding
          integer(c_int) :: dlb_enable
        end function
        function dlb_disable() bind(c, name='DLB_Disable')
          use iso_c_binding
          integer(c_int) :: dlb_disable
        end function
        function dlb_unsetmaxparallelism()                              &
     &    bind(c, name='DLB_UnsetMaxParallelism')
          use iso_c_binding
          integer(c_int) :: dlb_unsetmaxparallelism
        end function
        function dlb_lend() bind(c, name='DLB_Lend')
          use iso_c_binding
          integer(c_int) :: dlb_lend
        end function
        function dlb_reclaim() bind(c, name='DLB_Reclaim')
          use iso_c_binding
          integer(c_int) :: dlb_reclaim
        end function
        function dlb_borrow() bind(c, name='DLB_Borrow')
          use iso_c_binding
          integer(c_int) :: dlb_borrow
        end function
        function dlb_return() bind(c, name='DLB_Return')
          use iso_c_binding
          integer(c_int) :: dlb_return
        end function
        function dlb_polldrom_update()                                  &
     &    bind(c, name='DLB_PollDROM_Update')
          use iso_c_binding
          integer(c_int) :: dlb_polldrom_update
        end function
        function dlb_barrier() bind(c, name='DLB_Barrier')
          use iso_c_binding
          integer(c_int) :: dlb_barrier
        end function
        function dlb_barrierattach() bind(c, name='DLB_BarrierAttach')
          use iso_c_binding
          integer(c_int) :: dlb_barrierattach
        end function
        function dlb_barrierdetach() bind(c, name='DLB_BarrierDetach')
          use iso_c_binding
          integer(c_int) :: dlb_barrierdetach
        end function
        function dlb_lendcpu(cpuid) bind(c, name='DLB_LendCpu')
          use iso_c_binding
          integer(c_int), value :: cpuid
          integer(c_int) :: dlb_lendcpu
        end function
        function dlb_reclaimcpu(cpuid) bind(c, name='DLB_ReclaimCpu')
          use iso_c_binding
          integer(c_int), value :: cpuid
          integer(c_int) :: dlb_reclaimcpu
        end function
        function dlb_acquirecpu(cpuid) bind(c, name='DLB_AcquireCpu')
          use iso_c_binding
          integer(c_int), value :: cpuid
          integer(c_int) :: dlb_acquirecpu
        end function
        function dlb_borrowcpu(cpuid) bind(c, name='DLB_BorrowCpu')
          use iso_c_binding
          integer(c_int), value :: cpuid
          integer(c_int) :: dlb_borrowcpu
        end function
        function dlb_returncpu(cpuid) bind(c, name='DLB_ReturnCpu')
          use iso_c_binding
          integer(c_int), value :: cpuid
          integer(c_int) :: dlb_returncpu
        end function
        function dlb_checkcpuavailability(cpuid)                        &
     &    bind(c, name='DLB_CheckCpuAvailability')
          use iso_c_binding
          integer(c_int), value :: cpuid
          integer(c_int) :: dlb_checkcpuavailability
        end function
        function dlb_lendcpus(ncpus) bind(c, name='DLB_LendCpus')
          use iso_c_binding
          integer(c_int), value :: ncpus
          integer(c_int) :: dlb_lendcpus
        end function
        function dlb_reclaimcpus(ncpus) bind(c, name='DLB_ReclaimCpus')
          use iso_c_binding
          integer(c_int), value :: ncpus
          integer(c_int) :: dlb_reclaimcpus
        end function
        function dlb_acquirecpus(ncpus) bind(c, name='DLB_AcquireCpus')
          use iso_c_binding
          integer(c_int), value :: ncpus
          integer(c_int) :: dlb_acquirecpus
        end function
        function dlb_borrowcpus(ncpus) bind(c, name='DLB_BorrowCpus')
          use iso_c_binding
          integer(c_int), value :: ncpus
          integer(c_int) :: dlb_borrowcpus
        end function
        function dlb_lendcpumask(mask) bind(c, name='DLB_LendCpuMask')
          use iso_c_binding
          type(c_ptr), value :: mask
          integer(c_int) :: dlb_lendcpumask
        end function
        function dlb_reclaimcpumask(mask)                               &
     &    bind(c, name='DLB_ReclaimCpuMask')
          use iso_c_binding
          type(c_ptr), value :: mask
          integer(c_int) :: dlb_reclaimcpumask
        end function
        function dlb_acquirecpumask(mask)                               &
     &    bind(c, name='DLB_AcquireCpuMask')
          use iso_c_binding
          type(c_ptr), value :: mask
          integer(c_int) :: dlb_acquirecpumask
        end function
        function dlb_borrowcpumask(mask)                                &
     &    bind(c, name='DLB_BorrowCpuMask')
          use iso_c_binding
          type(c_ptr), value :: mask
          integer(c_int) :: dlb_borrowcpumask
        end function
        function dlb_returncpumask(mask)                                &
     &    bind(c, name='DLB_ReturnCpuMask')
          use iso_c_binding
          type(c_ptr), value :: mask
          integer(c_int) :: dlb_returncpumask
        end function
        function dlb_acquirecpusinmask(ncpus, mask)                     &
     &    bind(c, name='DLB_AcquireCpusInMask')
          use iso_c_binding
          integer(c_int), value :: ncpus
          type(c_ptr), value :: mask
          integer(c_int) :: dlb_acquirecpusinmask
        end function
        function dlb_borrowcpusinmask(ncpus, mask)                      &
     &    bind(c, name='DLB_BorrowCpusInMask')
          use iso_c_binding
          integer(c_int), value :: ncpus
          type(c_ptr), value :: mask
          integer(c_int) :: dlb_borrowcpusinmask
        end function
        function dlb_barriernamedregister(barrier_name, flags)          &
     &    bind(c, name='DLB_BarrierNamedRegister')
          use iso_c_binding
          character(kind=c_char), intent(in) :: barrier_name(*)
          integer(c_int), value :: flags
          type(c_ptr) :: dlb_barriernamedregister
        end function
        function dlb_barriernamedget(barrier_name, flags)               &
     &    bind(c, name='DLB_BarrierNamedGet')
          use iso_c_binding
          character(kind=c_char), intent(in) :: barrier_name(*)
          integer(c_int), value :: flags
          type(c_ptr) :: dlb_barriernamedget
        end function
        function dlb_barriernamed(handle)                               &
     &    bind(c, name='DLB_BarrierNamed')
          use iso_c_binding
          type(c_ptr), value :: handle
          integer(c_int) :: dlb_barriernamed
        end function
        function dlb_barriernamedattach(handle)                         &
     &    bind(c, name='DLB_BarrierNamedAttach')
          use iso_c_binding
          type(c_ptr), value :: handle
          integer(c_int) :: dlb_barriernamedattach
        end function
        function dlb_barriernameddetach(handle)                         &
     &    bind(c, name='DLB_BarrierNamedDetach')
          use iso_c_binding
          type(c_ptr), value :: handle
          integer(c_int) :: dlb_barriernameddetach
        end function
        function dlb_init(ncpus, mask, dlb_args)                        &
     &    bind(c, name='DLB_Init')
          use iso_c_binding
          integer(c_int), value :: ncpus
          type(c_ptr), value :: mask
          character(kind=c_char), intent(in) :: dlb_args(*)
          integer(c_int) :: dlb_init
        end function
        function dlb_setmaxparallelism(maxp)                            &
     &    bind(c, name='DLB_SetMaxParallelism')
          use iso_c_binding
          integer(c_int), value :: maxp
          integer(c_int) :: dlb_setmaxparallelism
        end function
        function dlb_callbackset(which, callback, arg)                  &
     &    bind(c, name='DLB_CallbackSet')
          use iso_c_binding
          integer(c_int), value :: which
          type(c_funptr), value :: callback
          type(*), optional, target :: arg
          integer(c_int) :: dlb_callbackset
        end function
        function dlb_callbackget(which, callback, arg)                  &
     &    bind(c, name='DLB_CallbackGet')
          use iso_c_binding
          integer(c_int), value :: which
          type(c_funptr), intent(out) :: callback
          type(c_ptr), optional, intent(out) :: arg
          integer(c_int) :: dlb_callbackget
        end function
        function dlb_polldrom(ncpus, mask) bind(c, name='DLB_PollDROM')
          use iso_c_binding
          integer(c_int), intent(out) :: ncpus
          type(c_ptr), value :: mask
          integer(c_int) :: dlb_polldrom
        end function
        function dlb_setvariable(variable, val)                         &
     &    bind(c, name='DLB_SetVariable')
          use iso_c_binding
          character(kind=c_char), intent(in) :: variable(*), val(*)
          integer(c_int) :: dlb_setvariable
        end function
        function dlb_getvariable(variable, val)                         &
     &    bind(c, name='DLB_GetVariable')
          use iso_c_binding
          character(kind=c_char), intent(in) :: variable(*)
          character(kind=c_char), intent(out) :: val(*)
          integer(c_int) :: dlb_getvariable
        end function
! Leave the argument out.
        function dlb_printvariables(unused)                             &
     &    bind(c, name='DLB_PrintVariables')
          use iso_c_binding
          type(*), optional :: unused
          integer(c_int) :: dlb_printvariables
        end function
        function dlb_printshmem(num_columns, flags)                     &
     &    bind(c, name='DLB_PrintShmem')
          use iso_c_binding
          integer(c_int), value :: num_columns, flags
          integer(c_int) :: dlb_printshmem
        end function
        function dlb_strerror(errnum) bind(c, name='DLB_Strerror')
          use iso_c_binding
          integer(c_int), value :: errnum
          type(c_ptr) :: dlb_strerror
        end function
        function dlb_setobserverrole(thread_is_observer)                &
     &    bind(c, name='DLB_SetObserverRole')
          use iso_c_binding
          logical(c_bool), value :: thread_is_observer
          integer(c_int) :: dlb_setobserverrole
        end function
        function dlb_getversion(major, minor, patch)                    &
     &    bind(c, name='DLB_GetVersion')
          use iso_c_binding
          integer(c_int), intent(out) :: major, minor, patch
          integer(c_int) :: dlb_getversion
        end function
      end interface
