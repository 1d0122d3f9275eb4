groups:
  - name: stallwatch
    rules:
      - alert: StallwatchLastingLoss
        # Lost time is summed over a node's jobs, so it is divided by the sum of their time.
        # The second part ends the alert as soon as its verdicts are silenced, where the rate would take minutes.
        expr: |
          rate(stallwatch_lost_seconds_total{silenced="false"}[5m])
            / ignoring (case, silenced) group_left () (rate(stallwatch_job_seconds_total[5m]) > 0)
            > 0.1
          unless on (instance, case) (
            stallwatch_verdicts_open{silenced="true"}
            unless on (instance, case) stallwatch_verdicts_open{silenced="false"}
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.instance }} lose {{ $value | humanizePercentage }} of their time to {{ $labels.case }}"

      - alert: StallwatchSlowSteps
        # It holds whatever the cause, and ends as soon as all of the node's stalls are silenced.
        expr: |
          stallwatch_step_median_seconds / stallwatch_step_baseline_seconds - 1 > 0.15
          unless on (instance) (
            stallwatch_verdicts_open{kind="stall", silenced="true"}
            unless on (instance) stallwatch_verdicts_open{kind="stall", silenced="false"}
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A job's steps on {{ $labels.instance }} take {{ $value | humanizePercentage }} longer than its baseline"

      - alert: StallwatchHostSlowsServer
        expr: stallwatch_server_host_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The host slows the server on port {{ $labels.port }} of {{ $labels.instance }}; see `stallwatch check`"

      - alert: StallwatchSlowRequests
        # No cause on the host explains it. The wait leaves an autoscaler time to answer a rise in load.
        expr: max without (kind, owner, drain, silenced) (stallwatch_verdicts_open{case="request-latency", silenced="false"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A server on {{ $labels.instance }} answers more slowly than it did; see `stallwatch check`"

      - alert: StallwatchJobHangs
        # A node whose ranks all wait cannot see that one elsewhere only saves, so this outlasts most checkpoints.
        expr: max without (kind, owner, drain, silenced) (stallwatch_verdicts_open{case=~"collective-hang|job-hang", silenced="false"})
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "A job hangs on {{ $labels.instance }}; see `stallwatch check`"

      - alert: StallwatchDrain
        expr: max without (kind, owner, drain, silenced) (stallwatch_verdicts_open{drain="true", silenced="false"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a {{ $labels.case }} that warrants a drain"

      - alert: StallwatchProbeLost
        # A probe that never ran on a node, or that an operator paused or turned off, is no loss.
        expr: |
          max without (state) (
            stallwatch_probe_state{state=~"failed|hung"}
            or (
              stallwatch_probe_state{state="unavailable"}
              and on (instance, probe) max_over_time(stallwatch_probe_state{state=~"ok|limited"}[1d])
            )
            or (
              stallwatch_probe_state{state="limited", probe=~"jobs|block"}
              and on (instance, probe) max_over_time(stallwatch_probe_state{state="ok"}[1d])
            )
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.probe }} probe on {{ $labels.instance }} has lost sight; see `stallwatch status`"

      - alert: StallwatchDown
        # By what the target used to give, so that it holds under any job name.
        expr: |
          up == 0 and on (job, instance) max_over_time(stallwatch_build_info[1d])
          or time() - stallwatch_last_tick_timestamp_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "stallwatch on {{ $labels.instance }} no longer watches"
