# For `promtool test rules`.
rule_files: [rules.yml, alerts.yml]
group_eval_order: [ballast-efficiency, ballast-alerts]
evaluation_interval: 1m

tests:
  - name: ranks of 90, 50 and 40, 20 useful seconds on two nodes
    interval: 1m
    input_series:
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="1",instance="a",world="w"}', values: 140x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="1",instance="a",world="w"}', values: 60x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="1",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="1",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="1",instance="a",world="w"}', values: 0.9x60 }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="1",instance="a",world="w"}', values: 2x60 }
      - { series: 'ballast_world_size_ranks{job="ballast",user="ann",job_id="1",instance="a",world="w"}', values: 4x60 }
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="1",instance="b",world="w"}', values: 60x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="1",instance="b",world="w"}', values: 140x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="1",instance="b",world="w"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="1",instance="b",world="w"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="1",instance="b",world="w"}', values: 0.4x60 }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="1",instance="b",world="w"}', values: 2x60 }
      - { series: 'ballast_world_size_ranks{job="ballast",user="ann",job_id="1",instance="b",world="w"}', values: 4x60 }
      - { series: 'ballast_job_running{job="ballast",user="ann",job_id="1",instance="a"}', values: 1x60 }
    promql_expr_test:
      - expr: round(100 * job_id:ballast_parallel_efficiency:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="1"}', value: 50 }]
      - expr: round(100 * job_id:ballast_communication_efficiency:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="1"}', value: 90 }]
      - expr: round(100 * job_id:ballast_load_balance:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="1"}', value: 56 }]
      - expr: round(100 * job_id:ballast_load_balance_in:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="1"}', value: 78 }]
      - expr: round(100 * job_id:ballast_load_balance_out:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="1"}', value: 71 }]
      - expr: round(100 * job_id:ballast_coverage:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="1"}', value: 100 }]

  - name: two even steps of different efficiency are no imbalance, and the first counts after it has left
    interval: 1m
    input_series:
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="2",instance="a",world="w"}', values: 180x2 stale }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="2",instance="a",world="w"}', values: 20x2 stale }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="2",instance="a",world="w"}', values: 0x2 stale }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="2",instance="a",world="w"}', values: 0x2 stale }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="2",instance="a",world="w"}', values: 0.9x2 stale }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="2",instance="a",world="w"}', values: 2x2 stale }
      - { series: 'ballast_world_size_ranks{job="ballast",user="ann",job_id="2",instance="a",world="w"}', values: 2x2 stale }
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="2",instance="b",world="rest-b"}', values: 60x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="2",instance="b",world="rest-b"}', values: 140x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="2",instance="b",world="rest-b"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="2",instance="b",world="rest-b"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="2",instance="b",world="rest-b"}', values: 0.3x60 }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="2",instance="b",world="rest-b"}', values: 2x60 }
      - { series: 'ballast_job_running{job="ballast",user="ann",job_id="2",instance="a"}', values: 1x60 }
    promql_expr_test:
      - expr: round(100 * job_id:ballast_parallel_efficiency:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="2"}', value: 60 }]
      - expr: round(100 * job_id:ballast_load_balance:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="2"}', value: 100 }]
      - expr: round(100 * job_id:ballast_load_balance_out:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="2"}', value: 100 }]
      - expr: round(100 * job_id:ballast_coverage:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="2"}', value: 100 }]

  - name: a node that reaches Finalize early waits for the last
    interval: 1m
    input_series:
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="3",instance="a",world="w"}', values: 100x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="3",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="3",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="3",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="3",instance="a",world="w"}', values: 1x60 }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="3",instance="a",world="w"}', values: 1x60 }
      - { series: 'ballast_world_size_ranks{job="ballast",user="ann",job_id="3",instance="a",world="w"}', values: 2x60 }
      - { series: 'ballast_world_finalize_time_seconds{job="ballast",user="ann",job_id="3",instance="a",world="w"}', values: 1100x60 }
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="3",instance="b",world="w"}', values: 40x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="3",instance="b",world="w"}', values: 0x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="3",instance="b",world="w"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="3",instance="b",world="w"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="3",instance="b",world="w"}', values: 1x60 }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="3",instance="b",world="w"}', values: 1x60 }
      - { series: 'ballast_world_size_ranks{job="ballast",user="ann",job_id="3",instance="b",world="w"}', values: 2x60 }
      - { series: 'ballast_world_finalize_time_seconds{job="ballast",user="ann",job_id="3",instance="b",world="w"}', values: 1040x60 }
      - { series: 'ballast_job_running{job="ballast",user="ann",job_id="3",instance="a"}', values: 1x60 }
    promql_expr_test:
      - expr: round(100 * job_id:ballast_parallel_efficiency:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="3"}', value: 70 }]
      - expr: round(100 * job_id:ballast_communication_efficiency:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="3"}', value: 100 }]
      - expr: round(100 * job_id:ballast_load_balance_out:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="3"}', value: 70 }]

  - name: a job that is mostly unknown has no figure and no alert
    interval: 1m
    input_series:
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="4",instance="a",world="w"}', values: 1x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="4",instance="a",world="w"}', values: 9x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="4",instance="a",world="w"}', values: 90x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="4",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="4",instance="a",world="w"}', values: 0.1x60 }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="4",instance="a",world="w"}', values: 2x60 }
      - { series: 'ballast_world_size_ranks{job="ballast",user="ann",job_id="4",instance="a",world="w"}', values: 8x60 }
      - { series: 'ballast_job_running{job="ballast",user="ann",job_id="4",instance="a"}', values: 1x60 }
    promql_expr_test:
      - expr: round(100 * job_id:ballast_parallel_efficiency:ratio)
        eval_time: 5m
        exp_samples: []
      - expr: round(100 * job_id:ballast_load_balance:ratio)
        eval_time: 5m
        exp_samples: []
      - expr: round(100 * job_id:ballast_coverage:ratio)
        eval_time: 5m
        exp_samples: [{ labels: '{job="ballast",user="ann",job_id="4"}', value: 25 }]
    alert_rule_test:
      - alertname: BallastLowEfficiency
        eval_time: 45m
        exp_alerts: []

  - name: an uneven job alerts after half an hour, unless it has ended or its error is wide
    interval: 1m
    input_series:
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="5",instance="a",world="w"}', values: 160x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="5",instance="a",world="w"}', values: 240x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="5",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="5",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="5",instance="a",world="w"}', values: 1x60 }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="5",instance="a",world="w"}', values: 4x60 }
      - { series: 'ballast_world_size_ranks{job="ballast",user="ann",job_id="5",instance="a",world="w"}', values: 4x60 }
      - { series: 'ballast_job_running{job="ballast",user="ann",job_id="5",instance="a"}', values: 1x60 }
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="6",instance="a",world="x"}', values: 160x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="6",instance="a",world="x"}', values: 240x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="6",instance="a",world="x"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="6",instance="a",world="x"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="6",instance="a",world="x"}', values: 1x60 }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="6",instance="a",world="x"}', values: 4x60 }
      - { series: 'ballast_world_size_ranks{job="ballast",user="ann",job_id="6",instance="a",world="x"}', values: 4x60 }
      - { series: 'ballast_job_running{job="ballast",user="ann",job_id="6",instance="a"}', values: 0x60 }
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="7",instance="a",world="y"}', values: 160x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="7",instance="a",world="y"}', values: 240x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="7",instance="a",world="y"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="7",instance="a",world="y"}', values: 160x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="7",instance="a",world="y"}', values: 1x60 }
      - { series: 'ballast_world_ranks{job="ballast",user="ann",job_id="7",instance="a",world="y"}', values: 4x60 }
      - { series: 'ballast_world_size_ranks{job="ballast",user="ann",job_id="7",instance="a",world="y"}', values: 4x60 }
      - { series: 'ballast_job_running{job="ballast",user="ann",job_id="7",instance="a"}', values: 1x60 }
    alert_rule_test:
      - alertname: BallastLowEfficiency
        eval_time: 20m
        exp_alerts: []
      - alertname: BallastLowEfficiency
        eval_time: 45m
        exp_alerts:
          - exp_labels: { severity: info, job: ballast, user: ann, job_id: "5" }
            exp_annotations: { summary: "Job 5 of ann does useful work 40% of the time." }
      - alertname: BallastImbalance
        eval_time: 45m
        exp_alerts:
          - exp_labels: { severity: info, job: ballast, user: ann, job_id: "5" }
            exp_annotations: { summary: "Job 5 of ann has a load balance of 40%." }

  - name: idle OpenMP threads are no MPI imbalance and raise an alert, and a wait for a GPU raises none
    interval: 1m
    input_series:
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="8",instance="a",world="w"}', values: 30x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="8",instance="a",world="w"}', values: 20x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="8",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="8",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="8",instance="a",world="w"}', values: 0.8x60 }
      - { series: 'ballast_job_running{job="ballast",user="ann",job_id="8",instance="a"}', values: 1x60 }
      - { series: 'ballast_world_omp_serial_seconds_total{job="ballast",user="ann",job_id="8",instance="a",world="w"}', values: 40x60 }
      - { series: 'ballast_world_omp_imbalance_seconds_total{job="ballast",user="ann",job_id="8",instance="a",world="w"}', values: 10x60 }
      - { series: 'ballast_world_useful_seconds_total{job="ballast",user="ann",job_id="9",instance="a",world="w"}', values: 30x60 }
      - { series: 'ballast_world_mpi_seconds_total{job="ballast",user="ann",job_id="9",instance="a",world="w"}', values: 20x60 }
      - { series: 'ballast_world_unknown_seconds_total{job="ballast",user="ann",job_id="9",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_error_seconds{job="ballast",user="ann",job_id="9",instance="a",world="w"}', values: 0x60 }
      - { series: 'ballast_world_busiest_rank_ratio{job="ballast",user="ann",job_id="9",instance="a",world="w"}', values: 0.8x60 }
      - { series: 'ballast_job_running{job="ballast",user="ann",job_id="9",instance="a"}', values: 1x60 }
      - { series: 'ballast_world_offload_seconds_total{job="ballast",user="ann",job_id="9",instance="a",world="w"}', values: 50x60 }
    promql_expr_test:
      - expr: round(100 * job_id:ballast_parallel_efficiency:ratio)
        eval_time: 5m
        exp_samples:
          - { labels: '{job="ballast",user="ann",job_id="8"}', value: 30 }
          - { labels: '{job="ballast",user="ann",job_id="9"}', value: 30 }
      - expr: round(100 * job_id:ballast_load_balance:ratio)
        eval_time: 5m
        exp_samples:
          - { labels: '{job="ballast",user="ann",job_id="8"}', value: 100 }
          - { labels: '{job="ballast",user="ann",job_id="9"}', value: 100 }
      - expr: round(100 * job_id:ballast_omp_parallel_efficiency:ratio)
        eval_time: 5m
        exp_samples:
          - { labels: '{job="ballast",user="ann",job_id="8"}', value: 50 }
      - expr: round(100 * job_id:ballast_offload_efficiency:ratio)
        eval_time: 5m
        exp_samples:
          - { labels: '{job="ballast",user="ann",job_id="9"}', value: 38 }
    alert_rule_test:
      - alertname: BallastLowEfficiency
        eval_time: 45m
        exp_alerts:
          - exp_labels: { severity: info, job: ballast, user: ann, job_id: "8" }
            exp_annotations: { summary: "Job 8 of ann does useful work 30% of the time." }

  - name: agents that are down or dropping
    interval: 1m
    input_series:
      - { series: 'up{job="nodes",instance="a"}', values: 1x5 0x20 }
      - { series: 'ballast_agent_info{job="nodes",instance="a"}', values: 1x5 stale }
      - { series: 'up{job="nodes",instance="printer"}', values: 0x25 }
      - { series: 'ballast_agent_dropped_total{job="nodes",instance="b",what="events"}', values: 0x5 7x30 }
    alert_rule_test:
      - alertname: BallastAgentDown
        eval_time: 8m
        exp_alerts: []
      - alertname: BallastAgentDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, job: nodes, instance: a }
            exp_annotations: { summary: "The agent at a cannot be scraped." }
      - alertname: BallastAgentDropping
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, job: nodes, instance: b, what: events }
            exp_annotations: { summary: "The agent at b is dropping events." }
      - alertname: BallastAgentDropping
        eval_time: 30m
        exp_alerts: []
