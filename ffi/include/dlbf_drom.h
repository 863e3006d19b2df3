! Part of dlb_drom.h, for Fortran in fixed or free form. A string ends
! with c_null_char.
! SPDX-License-Identifier: MIT OR Apache-2.0
      interface
        function dlb_drom_attach() bind(c, name='DLB_DROM_Attach')
          use iso_c_binding
          integer(c_int) :: dlb_drom_attach
        end function
        function dlb_drom_detach() bind(c, name='DLB_DROM_Detach')
          use iso_c_binding
          integer(c_int) :: dlb_drom_detach
        end function
        function dlb_drom_getnumcpus(ncpus)                             &
     &    bind(c, name='DLB_DROM_GetNumCpus')
          use iso_c_binding
          integer(c_int), intent(out) :: ncpus
          integer(c_int) :: dlb_drom_getnumcpus
        end function
        function dlb_drom_setprocessmaskstr(pid, mask, flags)           &
     &    bind(c, name='DLB_DROM_SetProcessMaskStr')
          use iso_c_binding
          integer(c_int), value :: pid
          character(kind=c_char), intent(in) :: mask(*)
          integer(c_int), value :: flags
          integer(c_int) :: dlb_drom_setprocessmaskstr
        end function
      end interface
