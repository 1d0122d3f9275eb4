# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a lasting loss fires; a small, a short and a silenced one do not
    interval: 1m
    input_series:
      - {series: 'stallwatch_lost_seconds_total{instance="lasting",case="cpu-quota",silenced="false"}', values: 0+18x30}
      - {series: 'stallwatch_lost_seconds_total{instance="small",case="cpu-quota",silenced="false"}', values: 0+3x30}
      - {series: 'stallwatch_lost_seconds_total{instance="short",case="cpu-quota",silenced="false"}', values: 0x11 0+50x3 150x14}
      - {series: 'stallwatch_lost_seconds_total{instance="silenced",case="cpu-quota",silenced="true"}', values: 0+18x30}
      - {series: 'stallwatch_lost_seconds_total{instance="just",case="cpu-quota",silenced="false"}', values: 0+18x19 342x10}
      - {series: 'stallwatch_verdicts_open{instance="just",case="cpu-quota",silenced="true"}', values: _x20 1x10}
      - {series: 'stallwatch_job_seconds_total{instance="lasting"}', values: 0+60x30}
      - {series: 'stallwatch_job_seconds_total{instance="small"}', values: 0+60x30}
      - {series: 'stallwatch_job_seconds_total{instance="short"}', values: 0+60x30}
      - {series: 'stallwatch_job_seconds_total{instance="silenced"}', values: 0+60x30}
      - {series: 'stallwatch_job_seconds_total{instance="just"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: StallwatchLastingLoss, eval_time: 9m, exp_alerts: []}
      - alertname: StallwatchLastingLoss
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: lasting, case: cpu-quota, silenced: "false", severity: warning}
            exp_annotations: {summary: Jobs on lasting lose 30% of their time to cpu-quota}

  - name: eight jobs that each lose 30% lose 30%, and three that each lose 6% do not fire
    interval: 1m
    input_series:
      - {series: 'stallwatch_lost_seconds_total{instance="eight",case="cpu-quota",silenced="false"}', values: 0+144x30}
      - {series: 'stallwatch_lost_seconds_total{instance="eight",case="python-gc",silenced="false"}', values: 0+24x30}
      - {series: 'stallwatch_job_seconds_total{instance="eight"}', values: 0+480x30}
      - {series: 'stallwatch_lost_seconds_total{instance="three",case="cpu-quota",silenced="false"}', values: 0+10.8x30}
      - {series: 'stallwatch_job_seconds_total{instance="three"}', values: 0+180x30}
      - {series: 'stallwatch_lost_seconds_total{instance="idle",case="cpu-quota",silenced="false"}', values: 50x30}
      - {series: 'stallwatch_job_seconds_total{instance="idle"}', values: 100x30}
    alert_rule_test:
      - alertname: StallwatchLastingLoss
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: eight, case: cpu-quota, silenced: "false", severity: warning}
            exp_annotations: {summary: Jobs on eight lose 30% of their time to cpu-quota}

  - name: steps that stay slow fire; a slight, a short, a silenced and an ended slowdown do not, nor a job with no baseline
    interval: 1m
    input_series:
      - {series: 'stallwatch_step_median_seconds{instance="slow",gpu="a"}', values: 0.3x4 0.42x25}
      - {series: 'stallwatch_step_baseline_seconds{instance="slow",gpu="a"}', values: 0.3x30}
      - {series: 'stallwatch_step_median_seconds{instance="slow",gpu="b"}', values: 2x30}
      - {series: 'stallwatch_step_baseline_seconds{instance="slow",gpu="b"}', values: 2x30}
      - {series: 'stallwatch_step_median_seconds{instance="slight",gpu="a"}', values: 0.33x30}
      - {series: 'stallwatch_step_baseline_seconds{instance="slight",gpu="a"}', values: 0.3x30}
      - {series: 'stallwatch_step_median_seconds{instance="short",gpu="a"}', values: 0.3x12 0.6x10 0.3x6}
      - {series: 'stallwatch_step_baseline_seconds{instance="short",gpu="a"}', values: 0.3x30}
      - {series: 'stallwatch_step_median_seconds{instance="learning",gpu="a"}', values: 0.9x30}
      - {series: 'stallwatch_step_median_seconds{instance="ended",gpu="a"}', values: 0.6x20 stale}
      - {series: 'stallwatch_step_baseline_seconds{instance="ended",gpu="a"}', values: 0.3x20 stale}
      - {series: 'stallwatch_step_median_seconds{instance="silenced",gpu="a"}', values: 0.6x30}
      - {series: 'stallwatch_step_baseline_seconds{instance="silenced",gpu="a"}', values: 0.3x30}
      - {series: 'stallwatch_step_median_seconds{instance="partly",gpu="a"}', values: 0.6x30}
      - {series: 'stallwatch_step_baseline_seconds{instance="partly",gpu="a"}', values: 0.3x30}
      - {series: 'stallwatch_verdicts_open{instance="slow",case="gpu-fault",kind="risk",silenced="true"}', values: 1x30}
      - {series: 'stallwatch_verdicts_open{instance="silenced",case="step-slowdown",kind="stall",silenced="true"}', values: 1x30}
      - {series: 'stallwatch_verdicts_open{instance="partly",case="python-gc",kind="stall",silenced="true"}', values: 1x30}
      - {series: 'stallwatch_verdicts_open{instance="partly",case="cpu-quota",kind="stall",silenced="false"}', values: 1x30}
    alert_rule_test:
      - {alertname: StallwatchSlowSteps, eval_time: 14m, exp_alerts: []}
      - alertname: StallwatchSlowSteps
        eval_time: 22m
        exp_alerts:
          - exp_labels: {instance: slow, gpu: a, severity: warning}
            exp_annotations: {summary: A job's steps on slow take 40% longer than its baseline}
          - exp_labels: {instance: partly, gpu: a, severity: warning}
            exp_annotations: {summary: A job's steps on partly take 100% longer than its baseline}

  - name: a lasting hang fires; a short or a silenced one does not
    interval: 1m
    input_series:
      - {series: 'stallwatch_verdicts_open{instance="hung",case="collective-hang",kind="stall",silenced="false"}', values: 1x10}
      - {series: 'stallwatch_verdicts_open{instance="saves",case="collective-hang",kind="stall",silenced="false"}', values: _x3 1x1 stale}
      - {series: 'stallwatch_verdicts_open{instance="known",case="job-hang",kind="stall",silenced="true"}', values: 1x10}
    alert_rule_test:
      - alertname: StallwatchJobHangs
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: hung, case: collective-hang, severity: warning}
            exp_annotations: {summary: A job hangs on hung; see `stallwatch check`}

  - name: only an unsilenced fault that warrants a drain fires
    interval: 1m
    input_series:
      - {series: 'stallwatch_verdicts_open{instance="bad",case="gpu-fault",kind="risk",drain="true",silenced="false"}', values: 1x10}
      - {series: 'stallwatch_verdicts_open{instance="known",case="gpu-fault",kind="risk",drain="true",silenced="true"}', values: 1x10}
      - {series: 'stallwatch_verdicts_open{instance="slow",case="cpu-quota",kind="stall",drain="false",silenced="false"}', values: 1x10}
    alert_rule_test:
      - {alertname: StallwatchDrain, eval_time: 1m, exp_alerts: []}
      - alertname: StallwatchDrain
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, case: gpu-fault, severity: critical}
            exp_annotations: {summary: bad has a gpu-fault that warrants a drain}

  - name: a probe that hangs or is lost fires; one that never ran or is paused does not
    interval: 1m
    input_series:
      - {series: 'stallwatch_probe_state{instance="a",probe="gpu",state="hung"}', values: 1x30}
      - {series: 'stallwatch_probe_state{instance="b",probe="profile",state="ok"}', values: 1x4 stale}
      - {series: 'stallwatch_probe_state{instance="b",probe="profile",state="unavailable"}', values: _x5 1x25}
      - {series: 'stallwatch_probe_state{instance="c",probe="jobs",state="ok"}', values: 1x4 stale}
      - {series: 'stallwatch_probe_state{instance="c",probe="jobs",state="limited"}', values: _x5 1x25}
      - {series: 'stallwatch_probe_state{instance="never",probe="clocks",state="unavailable"}', values: 1x30}
      - {series: 'stallwatch_probe_state{instance="reset",probe="gpu",state="ok"}', values: 1x4 stale}
      - {series: 'stallwatch_probe_state{instance="reset",probe="gpu",state="paused"}', values: _x5 1x25}
    alert_rule_test:
      - alertname: StallwatchProbeLost
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: a, probe: gpu, severity: warning}
            exp_annotations: {summary: The gpu probe on a has lost sight; see `stallwatch status`}
          - exp_labels: {instance: b, probe: profile, severity: warning}
            exp_annotations: {summary: The profile probe on b has lost sight; see `stallwatch status`}
          - exp_labels: {instance: c, probe: jobs, severity: warning}
            exp_annotations: {summary: The jobs probe on c has lost sight; see `stallwatch status`}

  - name: a daemon that is gone or stuck fires; another exporter does not
    interval: 1m
    input_series:
      - {series: 'up{job="gpus",instance="gone"}', values: 1x4 0x25}
      - {series: 'stallwatch_build_info{job="gpus",instance="gone"}', values: 1x4 stale}
      - {series: 'up{job="node",instance="other"}', values: 0x30}
      - {series: 'stallwatch_last_tick_timestamp_seconds{job="gpus",instance="stuck"}', values: 60x30}
      - {series: 'stallwatch_last_tick_timestamp_seconds{job="gpus",instance="fine"}', values: 0+60x30}
    alert_rule_test:
      - alertname: StallwatchDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: gpus, instance: gone, severity: warning}
            exp_annotations: {summary: stallwatch on gone no longer watches}
          - exp_labels: {job: gpus, instance: stuck, severity: warning}
            exp_annotations: {summary: stallwatch on stuck no longer watches}

  - name: a server that the host slows, or that stays slow, fires; a healthy, a briefly slow and a silenced one do not
    interval: 1m
    input_series:
      - {series: 'stallwatch_server_host_stalled{instance="rebuilds",gpu="a",port="8000"}', values: 0x4 1x25}
      - {series: 'stallwatch_server_host_stalled{instance="healthy",gpu="a",port="8000"}', values: 0x30}
      - {series: 'stallwatch_server_host_stalled{instance="brief",gpu="a",port="8000"}', values: 0x17 1x3 0x9}
      - {series: 'stallwatch_verdicts_open{instance="loaded",case="request-latency",kind="stall",silenced="false"}', values: 1x30}
      - {series: 'stallwatch_verdicts_open{instance="scaled",case="request-latency",kind="stall",silenced="false"}', values: _x12 1x9}
      - {series: 'stallwatch_verdicts_open{instance="known",case="request-latency",kind="stall",silenced="true"}', values: 1x30}
    alert_rule_test:
      - {alertname: StallwatchHostSlowsServer, eval_time: 8m, exp_alerts: []}
      - alertname: StallwatchHostSlowsServer
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: rebuilds, gpu: a, port: "8000", severity: warning}
            exp_annotations: {summary: The host slows the server on port 8000 of rebuilds; see `stallwatch check`}
      - alertname: StallwatchSlowRequests
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: loaded, case: request-latency, severity: warning}
            exp_annotations: {summary: A server on loaded answers more slowly than it did; see `stallwatch check`}
