! Every function of the Fortran headers, in one process.
module told
  use iso_c_binding
  implicit none
  integer :: gains = 0
contains
  subroutine gain(cpu) bind(c)
    integer(c_int), value :: cpu
    if (cpu == 0) gains = gains + 1
  end subroutine
  subroutine check(line, got, wanted)
    integer, intent(in) :: line, got, wanted
    if (got == wanted) return
    print '(3(a,i0))', 'line ', line, ': ', got, ', not ', wanted
    error stop
  end subroutine
end module

#define IS(wanted, got) call check(__LINE__, got, wanted)
#define OK(got) IS(0, got)
#define TRUE(fact) IS(1, merge(1, 0, fact))

program api
  use told
  implicit none
  include 'dlbf.h'
  include 'dlbf_drom.h'
  include 'dlbf_talp.h'
  character, parameter :: z = c_null_char
  integer(c_int64_t), target :: own(16) = 0, new(16) = 0
  integer(c_int) :: count, major, minor, patch
  character(64) :: text
  type(c_funptr) :: callback
  type(c_ptr) :: mask, barrier, region
  type(dlb_monitor_t), pointer :: monitor
  type(dlb_pop_metrics_t) :: pop
  type(dlb_node_metrics_t) :: node

  own(1) = 1
  mask = c_loc(own)
  IS(DLB_ERR_NOINIT, dlb_lend())
  OK(dlb_init(0, mask, '--lewi --drom --talp --talp-summary=none'//z))
  OK(dlb_callbackset(6, c_funloc(gain)))
  OK(dlb_callbackget(6, callback))
  TRUE(c_associated(callback, c_funloc(gain)))

  OK(dlb_lend()); OK(dlb_reclaim())
  OK(dlb_lendcpu(0)); OK(dlb_reclaimcpu(0))
  OK(dlb_lendcpumask(mask)); OK(dlb_reclaimcpumask(mask))
  OK(dlb_lendcpu(0)); OK(dlb_reclaimcpus(1))
  OK(dlb_lendcpu(0)); OK(dlb_acquirecpu(0))
  OK(dlb_lendcpu(0)); OK(dlb_acquirecpus(1))
  OK(dlb_lendcpu(0)); OK(dlb_acquirecpumask(mask))
  OK(dlb_lendcpu(0)); OK(dlb_acquirecpusinmask(1, mask))
  OK(dlb_lendcpu(0)); OK(dlb_borrow())
  OK(dlb_lendcpu(0)); OK(dlb_borrowcpu(0))
  OK(dlb_lendcpu(0)); OK(dlb_borrowcpus(1))
  OK(dlb_lendcpu(0)); OK(dlb_borrowcpumask(mask))
  OK(dlb_lendcpu(0)); OK(dlb_borrowcpusinmask(1, mask))
  IS(13, gains)
  IS(DLB_ERR_NOPOL, dlb_lendcpus(1))
  IS(DLB_NOUPDT, dlb_return())
  IS(DLB_NOUPDT, dlb_returncpu(0))
  IS(DLB_NOUPDT, dlb_returncpumask(mask))
  OK(dlb_checkcpuavailability(0))
  OK(dlb_setmaxparallelism(1)); OK(dlb_unsetmaxparallelism())
  OK(dlb_disable()); IS(DLB_ERR_DISBLD, dlb_lend()); OK(dlb_enable())

  OK(dlb_drom_attach()); OK(dlb_drom_getnumcpus(count)); TRUE(count >= 2)
  OK(dlb_drom_setprocessmaskstr(0, '0-1'//z, 16))
  OK(dlb_polldrom(count, c_loc(new))); TRUE(count == 2 .and. new(1) == 3)
  IS(DLB_NOUPDT, dlb_polldrom_update()); OK(dlb_drom_detach())

  OK(dlb_barrier()); IS(0, dlb_barrierdetach()); IS(1, dlb_barrierattach())
  barrier = dlb_barriernamedregister('one'//z, DLB_BARRIER_LEWI_OFF)
  TRUE(c_associated(barrier, dlb_barriernamedget('one'//z, 0)))
  OK(dlb_barriernamed(barrier))
  IS(DLB_ERR_PERM, dlb_barriernamedattach(barrier))
  IS(0, dlb_barriernameddetach(barrier))

  OK(dlb_setvariable('--lewi-greedy'//z, 'yes'//z))
  OK(dlb_getvariable('--lewi-greedy'//z, text)); TRUE(text(1:4) == 'yes'//z)
  OK(dlb_printvariables()); OK(dlb_printshmem(1, DLB_COLOR_AUTO))
  TRUE(c_associated(dlb_strerror(DLB_NOTED)))
  OK(dlb_getversion(major, minor, patch)); IS(37, 10 * major + minor)

  region = dlb_monitoringregionregister('loop'//z)
  call c_f_pointer(region, monitor)
  OK(dlb_monitoringregionstart(region)); OK(dlb_monitoringregionreset(region))
  OK(dlb_monitoringregionstart(region)); OK(dlb_monitoringregionupdate())
  OK(dlb_monitoringregionstop(transfer(DLB_LAST_OPEN_REGION_INT, c_null_ptr)))
  IS(11, 10 * monitor%num_resets + monitor%num_measurements)
  OK(dlb_monitoringregionreport(DLB_GLOBAL_REGION))
  region = dlb_monitoringregiongetglobal()
  TRUE(c_associated(region, dlb_monitoringregiongetimplicit()))
  OK(dlb_talp_collectpopmetrics(region, pop))
  TRUE(pop%name(1) == 'G' .and. pop%useful_time > 0 .and. pop%mpi_load_balance > 0.99)
  OK(dlb_talp_collectpopnodemetrics(region, node)); IS(1, node%processes_per_node)
  OK(dlb_talp_attach()); OK(dlb_talp_getnumcpus(count)); TRUE(count >= 2)
  OK(dlb_talp_querypopnodemetrics('loop'//z, node)); TRUE(node%load_balance > 0.99)
  OK(dlb_talp_detach())
  OK(dlb_setobserverrole(.true._c_bool))
  IS(DLB_ERR_PERM, dlb_monitoringregionstop(region))
  OK(dlb_setobserverrole(.false._c_bool))
  OK(dlb_finalize())
  print '(a)', '0 failures'
end program
