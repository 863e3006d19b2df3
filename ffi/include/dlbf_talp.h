! dlb_talp.h, for Fortran in fixed or free form. It needs iso_c_binding
! in use. A string ends with c_null_char. A region is a c_ptr to a
! dlb_monitor_t; transfer(DLB_LAST_OPEN_REGION_INT, c_null_ptr) is one.
! SPDX-License-Identifier: MIT OR Apache-2.0
      character(*), parameter :: DLB_GLOBAL_REGION_NAME = "Global"
      type(c_ptr), parameter :: DLB_GLOBAL_REGION = c_null_ptr,         &
     &    DLB_IMPLICIT_REGION = c_null_ptr,                             &
     &    DLB_MPI_REGION = c_null_ptr
      integer(c_intptr_t), parameter :: DLB_GLOBAL_REGION_INT = 0,      &
     &    DLB_LAST_OPEN_REGION_INT = 1
      integer, parameter :: DLB_MONITOR_NAME_MAX = 128

      type, bind(c) :: dlb_monitor_t
        type(c_ptr) :: name_
        integer(c_int) :: num_cpus
        real(c_float) :: avg_cpus
        integer(c_int64_t) :: cycles, instructions
        integer(c_int) :: num_measurements, num_resets
        integer(c_int64_t) :: num_mpi_calls
        integer(c_int64_t) :: num_omp_parallels, num_omp_tasks
        integer(c_int64_t) :: num_gpu_runtime_calls
        integer(c_int64_t) :: start_time, stop_time
        integer(c_int64_t) :: elapsed_time, useful_time, mpi_time
        integer(c_int64_t) :: omp_load_imbalance_time
        integer(c_int64_t) :: omp_scheduling_time
        integer(c_int64_t) :: omp_serialization_time
        integer(c_int64_t) :: gpu_runtime_time, gpu_useful_time
        integer(c_int64_t) :: gpu_communication_time, gpu_inactive_time
        type(c_ptr) :: data_
      end type

      type, bind(c) :: dlb_pop_metrics_t
        character(kind=c_char) :: name(DLB_MONITOR_NAME_MAX)
        integer(c_int) :: num_cpus, num_mpi_ranks, num_nodes
        real(c_float) :: avg_cpus
        integer(c_int) :: num_gpus
        real(c_double) :: cycles, instructions
        integer(c_int64_t) :: num_measurements, num_mpi_calls
        integer(c_int64_t) :: num_omp_parallels, num_omp_tasks
        integer(c_int64_t) :: num_gpu_runtime_calls
        integer(c_int64_t) :: elapsed_time, useful_time, mpi_time
        integer(c_int64_t) :: omp_load_imbalance_time
        integer(c_int64_t) :: omp_scheduling_time
        integer(c_int64_t) :: omp_serialization_time, gpu_runtime_time
        real(c_double) :: min_mpi_normd_proc, min_mpi_normd_node
        integer(c_int64_t) :: gpu_useful_time, gpu_communication_time
        integer(c_int64_t) :: gpu_inactive_time
        integer(c_int64_t) :: max_gpu_useful_time, max_gpu_active_time
        real(c_float) :: parallel_efficiency, mpi_parallel_efficiency
        real(c_float) :: mpi_communication_efficiency
        real(c_float) :: mpi_load_balance, mpi_load_balance_in
        real(c_float) :: mpi_load_balance_out
        real(c_float) :: omp_parallel_efficiency, omp_load_balance
        real(c_float) :: omp_scheduling_efficiency
        real(c_float) :: omp_serialization_efficiency
        real(c_float) :: device_offload_efficiency
        real(c_float) :: gpu_parallel_efficiency, gpu_load_balance
        real(c_float) :: gpu_communication_efficiency
        real(c_float) :: gpu_orchestration_efficiency
      end type

      type, bind(c) :: dlb_node_metrics_t
        character(kind=c_char) :: name(DLB_MONITOR_NAME_MAX)
        integer(c_int) :: node_id, processes_per_node
        integer(c_int64_t) :: total_useful_time, total_mpi_time
        integer(c_int64_t) :: max_useful_time, max_mpi_time
        real(c_float) :: parallel_efficiency, communication_efficiency
        real(c_float) :: load_balance
      end type

! Each has its own interface: gfortran 12 forgets VALUE in a shared one.
      interface
        function dlb_talp_attach() bind(c, name='DLB_TALP_Attach')
          use iso_c_binding
          integer(c_int) :: dlb_talp_attach
        end function
        function dlb_talp_detach() bind(c, name='DLB_TALP_Detach')
          use iso_c_binding
          integer(c_int) :: dlb_talp_detach
        end function
        function dlb_monitoringregionsupdate()                          &
     &    bind(c, name='DLB_MonitoringRegionsUpdate')
          use iso_c_binding
          integer(c_int) :: dlb_monitoringregionsupdate
        end function
        function dlb_monitoringregionupdate()                           &
     &    bind(c, name='DLB_MonitoringRegionsUpdate')
          use iso_c_binding
          integer(c_int) :: dlb_monitoringregionupdate
        end function
        function dlb_monitoringregiongetglobal()                        &
     &    bind(c, name='DLB_MonitoringRegionGetGlobal')
          use iso_c_binding
          type(c_ptr) :: dlb_monitoringregiongetglobal
        end function
        function dlb_monitoringregiongetimplicit()                      &
     &    bind(c, name='DLB_MonitoringRegionGetImplicit')
          use iso_c_binding
          type(c_ptr) :: dlb_monitoringregiongetimplicit
        end function
        function dlb_monitoringregionstart(handle)                      &
     &    bind(c, name='DLB_MonitoringRegionStart')
          use iso_c_binding
          type(c_ptr), value :: handle
          integer(c_int) :: dlb_monitoringregionstart
        end function
        function dlb_monitoringregionstop(handle)                       &
     &    bind(c, name='DLB_MonitoringRegionStop')
          use iso_c_binding
          type(c_ptr), value :: handle
          integer(c_int) :: dlb_monitoringregionstop
        end function
        function dlb_monitoringregionreset(handle)                      &
     &    bind(c, name='DLB_MonitoringRegionReset')
          use iso_c_binding
          type(c_ptr), value :: handle
          integer(c_int) :: dlb_monitoringregionreset
        end function
        function dlb_monitoringregionreport(handle)                     &
     &    bind(c, name='DLB_MonitoringRegionReport')
          use iso_c_binding
          type(c_ptr), value :: handle
          integer(c_int) :: dlb_monitoringregionreport
        end function
        function dlb_talp_getnumcpus(ncpus)                             &
     &    bind(c, name='DLB_TALP_GetNumCPUs')
          use iso_c_binding
          integer(c_int), intent(out) :: ncpus
          integer(c_int) :: dlb_talp_getnumcpus
        end function
        function dlb_monitoringregionregister(region_name)              &
     &    bind(c, name='DLB_MonitoringRegionRegister')
          use iso_c_binding
          character(kind=c_char), intent(in) :: region_name(*)
          type(c_ptr) :: dlb_monitoringregionregister
        end function
        function dlb_talp_querypopnodemetrics(name, node_metrics)       &
     &    bind(c, name='DLB_TALP_QueryPOPNodeMetrics')
          use iso_c_binding
          import :: dlb_node_metrics_t
          character(kind=c_char), intent(in) :: name(*)
          type(dlb_node_metrics_t), intent(out) :: node_metrics
          integer(c_int) :: dlb_talp_querypopnodemetrics
        end function
        function dlb_talp_collectpopmetrics(monitor, pop_metrics)       &
     &    bind(c, name='DLB_TALP_CollectPOPMetrics')
          use iso_c_binding
          import :: dlb_pop_metrics_t
          type(c_ptr), value :: monitor
          type(dlb_pop_metrics_t), intent(out) :: pop_metrics
          integer(c_int) :: dlb_talp_collectpopmetrics
        end function
        function dlb_talp_collectpopnodemetrics(monitor, node_metrics)  &
     &    bind(c, name='DLB_TALP_CollectPOPNodeMetrics')
          use iso_c_binding
          import :: dlb_node_metrics_t
          type(c_ptr), value :: monitor
          type(dlb_node_metrics_t), intent(out) :: node_metrics
          integer(c_int) :: dlb_talp_collectpopnodemetrics
        end function
      end interface
