# A job's POP efficiencies across nodes, over all its steps so far.
#
# Ranks are compared only within a world. Worlds are then weighted by their time, so that steps
# of different efficiency never look like imbalance. The rules build on each other, in this order.
groups:
  - name: ballast-efficiency
    rules:
      - record: job_id:ballast_running:max
        expr: max by (job, job_id, user) (ballast_job_running)

      # Counters for the dashboards' rates. Only hybrid worlds have the omp and offload series.
      - record: instance_world:ballast_classified:total
        expr: >
          sum by (job, instance, job_id, user, world) ({__name__=~"ballast_world_(useful|mpi|omp_.+|offload)_seconds_total"})

      - record: instance_world:ballast_omp:total
        expr: sum by (job, instance, job_id, user, world) ({__name__=~"ballast_world_omp_.+"})

      # A finished step leaves /metrics, but its job's figures still need it. So this rule copies
      # the worlds' series, and keeps its own last copy for as long as the job is about.
      - record: instance_world:ballast_kept:last
        expr: >
          label_replace({__name__=~"ballast_world_.+"}, "of", "$1", "__name__", "ballast_world_(.+)")
          or instance_world:ballast_kept:last and on (job, job_id, user) last_over_time(job_id:ballast_running:max[1h])

      - record: instance_world:ballast_measured:seconds
        expr: >
          sum by (job, instance, job_id, user, world) (instance_world:ballast_kept:last{of=~"(useful|mpi|omp_.+|offload)_seconds_total"})

      # Ranks that reach MPI_Finalize early wait there for the last node, and that is MPI time.
      - record: instance_world:ballast_classified:seconds
        expr: >
          instance_world:ballast_measured:seconds + on (job, instance, job_id, user, world) (
            instance_world:ballast_kept:last{of="ranks"} * ignoring (of) (
              max by (job, job_id, user, world) (instance_world:ballast_kept:last{of="finalize_time_seconds"})
              - on (job, job_id, user, world) group_right
                instance_world:ballast_kept:last{of="finalize_time_seconds"}
            )
          )
          or instance_world:ballast_measured:seconds

      - record: world:ballast_classified:seconds
        expr: sum by (job, job_id, user, world) (instance_world:ballast_classified:seconds)

      - record: instance_world:ballast_useful:ratio
        expr: >
          sum by (job, instance, job_id, user, world) (instance_world:ballast_kept:last{of="useful_seconds_total"})
          / (instance_world:ballast_classified:seconds > 0)

      - record: instance_world:ballast_outside_mpi:seconds
        expr: >
          sum by (job, instance, job_id, user, world) (instance_world:ballast_kept:last{of=~"(useful|omp_.+|offload)_seconds_total"})

      - record: world:ballast_busiest_rank:ratio
        expr: >
          max by (job, job_id, user, world) (
            instance_world:ballast_measured:seconds / (instance_world:ballast_classified:seconds > 0)
            * on (job, instance, job_id, user, world) instance_world:ballast_kept:last{of="busiest_rank_ratio"}
          )

      # A job has no efficiencies while more than half of its time is unknown.
      - record: job_id:ballast_classified:seconds
        expr: >
          sum by (job, job_id, user) (world:ballast_classified:seconds) > 0
          >= sum by (job, job_id, user) (instance_world:ballast_kept:last{of="unknown_seconds_total"})
          and job_id:ballast_running:max

      - record: job_id:ballast_parallel_efficiency:ratio
        expr: >
          sum by (job, job_id, user) (instance_world:ballast_kept:last{of="useful_seconds_total"})
          / job_id:ballast_classified:seconds

      - record: job_id:ballast_mpi_parallel_efficiency:ratio
        expr: sum by (job, job_id, user) (instance_world:ballast_outside_mpi:seconds) / job_id:ballast_classified:seconds

      - record: job_id:ballast_omp_parallel_efficiency:ratio
        expr: >
          1 - sum by (job, job_id, user) (instance_world:ballast_kept:last{of=~"omp_.+"})
          / job_id:ballast_classified:seconds

      - record: job_id:ballast_offload:ratio
        expr: >
          sum by (job, job_id, user) (instance_world:ballast_kept:last{of="offload_seconds_total"})
          / job_id:ballast_classified:seconds

      - record: job_id:ballast_offload_efficiency:ratio
        expr: 1 - job_id:ballast_offload:ratio / (job_id:ballast_mpi_parallel_efficiency:ratio > 0)

      - record: job_id:ballast_parallel_efficiency_error:ratio
        expr: >
          (
            sqrt(sum by (job, job_id, user) (instance_world:ballast_kept:last{of="error_seconds"} ^ 2))
            + sum by (job, job_id, user) (instance_world:ballast_kept:last{of="unknown_seconds_total"})
          ) / job_id:ballast_classified:seconds

      - record: job_id:ballast_communication_efficiency:ratio
        expr: >
          sum by (job, job_id, user) (world:ballast_busiest_rank:ratio * world:ballast_classified:seconds)
          / job_id:ballast_classified:seconds

      - record: job_id:ballast_busiest_node:ratio
        expr: >
          sum by (job, job_id, user) (
            max by (job, job_id, user, world) (
              instance_world:ballast_outside_mpi:seconds / (instance_world:ballast_classified:seconds > 0)
            ) * world:ballast_classified:seconds
          ) / job_id:ballast_classified:seconds

      - record: job_id:ballast_load_balance:ratio
        expr: clamp_max(job_id:ballast_mpi_parallel_efficiency:ratio / (job_id:ballast_communication_efficiency:ratio > 0), 1)

      - record: job_id:ballast_load_balance_in:ratio
        expr: clamp_max(job_id:ballast_busiest_node:ratio / (job_id:ballast_communication_efficiency:ratio > 0), 1)

      - record: job_id:ballast_load_balance_out:ratio
        expr: clamp_max(job_id:ballast_mpi_parallel_efficiency:ratio / (job_id:ballast_busiest_node:ratio > 0), 1)

      # The share of the ranks that the figures cover: below 1 while a node is missing.
      - record: job_id:ballast_coverage:ratio
        expr: >
          sum by (job, job_id, user) (ballast_world_ranks)
          / sum by (job, job_id, user) (
            max by (job, job_id, user, world) (ballast_world_size_ranks)
            or sum by (job, job_id, user, world) (ballast_world_ranks)
          )
