! dlb.h, for Fortran in fixed or free form. A string ends with
! c_null_char, and a mask is the c_loc of a cpu_set_t's 128 bytes.
! SPDX-License-Identifier: MIT OR Apache-2.0
      include 'dlbf-errors.h'
      integer, parameter :: DLB_COLOR_AUTO = 1, DLB_COLOR_ALWAYS = 2
      integer, parameter :: DLB_BARRIER_LEWI_OFF = 0,                   &
     &    DLB_BARRIER_LEWI_ON = 1, DLB_BARRIER_LEWI_RUNTIME = 2

      abstract interface
        function dlbf_all() bind(c)
          use iso_c_binding
          integer(c_int) :: dlbf_all
        end function
        function dlbf_one(cpuid) bind(c)
          use iso_c_binding
          integer(c_int), value :: cpuid
          integer(c_int) :: dlbf_one
        end function
        function dlbf_some(ncpus) bind(c)
          use iso_c_binding
          integer(c_int), value :: ncpus
          integer(c_int) :: dlbf_some
        end function
        function dlbf_mask(mask) bind(c)
          use iso_c_binding
          type(c_ptr), value :: mask
          integer(c_int) :: dlbf_mask
        end function
        function dlbf_among(ncpus, mask) bind(c)
          use iso_c_binding
          integer(c_int), value :: ncpus
          type(c_ptr), value :: mask
          integer(c_int) :: dlbf_among
        end function
        function dlbf_join(barrier_name, flags) bind(c)
          use iso_c_binding
          character(kind=c_char), intent(in) :: barrier_name(*)
          integer(c_int), value :: flags
          type(c_ptr) :: dlbf_join
        end function
        function dlbf_meet(handle) bind(c)
          use iso_c_binding
          type(c_ptr), value :: handle
          integer(c_int) :: dlbf_meet
        end function
      end interface

      procedure(dlbf_all), bind(c, name='DLB_Finalize') :: dlb_finalize
      procedure(dlbf_all), bind(c, name='DLB_Enable') :: dlb_enable
      procedure(dlbf_all), bind(c, name='DLB_Disable') :: dlb_disable
      procedure(dlbf_all), bind(c, name='DLB_UnsetMaxParallelism')      &
     &    :: dlb_unsetmaxparallelism
      procedure(dlbf_all), bind(c, name='DLB_Lend') :: dlb_lend
      procedure(dlbf_all), bind(c, name='DLB_Reclaim') :: dlb_reclaim
      procedure(dlbf_all), bind(c, name='DLB_Borrow') :: dlb_borrow
      procedure(dlbf_all), bind(c, name='DLB_Return') :: dlb_return
      procedure(dlbf_all), bind(c, name='DLB_PollDROM_Update')          &
     &    :: dlb_polldrom_update
      procedure(dlbf_all), bind(c, name='DLB_Barrier') :: dlb_barrier
      procedure(dlbf_all), bind(c, name='DLB_BarrierAttach')            &
     &    :: dlb_barrierattach
      procedure(dlbf_all), bind(c, name='DLB_BarrierDetach')            &
     &    :: dlb_barrierdetach
      procedure(dlbf_one), bind(c, name='DLB_LendCpu') :: dlb_lendcpu
      procedure(dlbf_one), bind(c, name='DLB_ReclaimCpu')               &
     &    :: dlb_reclaimcpu
      procedure(dlbf_one), bind(c, name='DLB_AcquireCpu')               &
     &    :: dlb_acquirecpu
      procedure(dlbf_one), bind(c, name='DLB_BorrowCpu')                &
     &    :: dlb_borrowcpu
      procedure(dlbf_one), bind(c, name='DLB_ReturnCpu')                &
     &    :: dlb_returncpu
      procedure(dlbf_one), bind(c, name='DLB_CheckCpuAvailability')     &
     &    :: dlb_checkcpuavailability
      procedure(dlbf_some), bind(c, name='DLB_LendCpus') :: dlb_lendcpus
      procedure(dlbf_some), bind(c, name='DLB_ReclaimCpus')             &
     &    :: dlb_reclaimcpus
      procedure(dlbf_some), bind(c, name='DLB_AcquireCpus')             &
     &    :: dlb_acquirecpus
      procedure(dlbf_some), bind(c, name='DLB_BorrowCpus')              &
     &    :: dlb_borrowcpus
      procedure(dlbf_mask), bind(c, name='DLB_LendCpuMask')             &
     &    :: dlb_lendcpumask
      procedure(dlbf_mask), bind(c, name='DLB_ReclaimCpuMask')          &
     &    :: dlb_reclaimcpumask
      procedure(dlbf_mask), bind(c, name='DLB_AcquireCpuMask')          &
     &    :: dlb_acquirecpumask
      procedure(dlbf_mask), bind(c, name='DLB_BorrowCpuMask')           &
     &    :: dlb_borrowcpumask
      procedure(dlbf_mask), bind(c, name='DLB_ReturnCpuMask')           &
     &    :: dlb_returncpumask
      procedure(dlbf_among), bind(c, name='DLB_AcquireCpusInMask')      &
     &    :: dlb_acquirecpusinmask
      procedure(dlbf_among), bind(c, name='DLB_BorrowCpusInMask')       &
     &    :: dlb_borrowcpusinmask
      procedure(dlbf_join), bind(c, name='DLB_BarrierNamedRegister')    &
     &    :: dlb_barriernamedregister
      procedure(dlbf_join), bind(c, name='DLB_BarrierNamedGet')         &
     &    :: dlb_barriernamedget
      procedure(dlbf_meet), bind(c, name='DLB_BarrierNamed')            &
     &    :: dlb_barriernamed
      procedure(dlbf_meet), bind(c, name='DLB_BarrierNamedAttach')      &
     &    :: dlb_barriernamedattach
      procedure(dlbf_meet), bind(c, name='DLB_BarrierNamedDetach')      &
     &    :: dlb_barriernameddetach

      interface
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
