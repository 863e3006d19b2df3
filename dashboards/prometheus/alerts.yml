# Alerts on top of rules.yml. A job's alert fires only if it would hold at the kind end of the error.
# The CPUs of a job that uses GPUs are meant to wait, so it raises none.
groups:
  - name: ballast-alerts
    rules:
      - alert: BallastLowEfficiency
        expr: >
          job_id:ballast_parallel_efficiency:ratio < (0.5 - job_id:ballast_parallel_efficiency_error:ratio)
          and job_id:ballast_running:max == 1
          unless job_id:ballast_offload:ratio >= 0.01
        for: 30m
        labels:
          severity: info
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} does useful work {{ $value | humanizePercentage }} of the time.

      - alert: BallastImbalance
        expr: >
          job_id:ballast_load_balance:ratio < (0.7 - job_id:ballast_parallel_efficiency_error:ratio)
          and job_id:ballast_running:max == 1
          unless job_id:ballast_offload:ratio >= 0.01
        for: 30m
        labels:
          severity: info
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} has a load balance of {{ $value | humanizePercentage }}.

      # A target counts as an agent if its scrape job is called ballast, or if it was one within a day.
      - alert: BallastAgentDown
        expr: >
          up{job="ballast"} == 0
          or (up == 0 and on (job, instance) last_over_time(ballast_agent_info[1d]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The agent at {{ $labels.instance }} cannot be scraped.

      - alert: BallastAgentDropping
        expr: increase(ballast_agent_dropped_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: The agent at {{ $labels.instance }} is dropping {{ $labels.what }}.
