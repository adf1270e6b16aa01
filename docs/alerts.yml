# Alert rules for Intertie. They expect the scrape job to be named intertie.
groups:
  - name: intertie
    rules:
      - alert: IntertieDown
        expr: up{job="intertie"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, or its token has expired. Run `intertie doctor`."
      - alert: IntertieDiskLow
        expr: intertie_disk_low == 1
        labels: { severity: critical }
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, so it takes nothing new. Make room."
      - alert: IntertieBatchSystemDown
        expr: intertie_backend_up == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The batch system of {{ $labels.instance }} does not answer. Run `intertie doctor`."
      - alert: IntertieClockJumped
        expr: intertie_clock_jumped == 1
        labels: { severity: critical }
        annotations:
          summary: "The clock of {{ $labels.instance }} has jumped. If it is right, run `intertie restart --take-clock`."
      - alert: IntertieNoSandbox
        expr: intertie_sandbox_up == 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot isolate guests. Run `intertie doctor`."
      - alert: IntertiePartnerAway
        expr: intertie_partner_connected == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has no link to {{ $labels.partner }}."
      - alert: IntertieClocksApart
        expr: abs(intertie_partner_clock_offset_seconds) > 30
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The clock of {{ $labels.partner }} is {{ $value }} s off. Past 60 s no job moves between the two."
      - alert: IntertieJobsLost
        expr: increase(intertie_jobs_ended_total{state="lost"}[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Jobs of {{ $labels.instance }} were lost. See `intertie jobs`."
      - alert: IntertieNodesHeldBack
        expr: intertie_clusters_held_back > 0
        labels: { severity: warning }
        annotations:
          summary: "A cluster's teardown has failed at {{ $labels.instance }}. See `intertie cluster list`."
      - alert: IntertieAgreementEnding
        expr: intertie_partner_agreement_end_timestamp_seconds - time() < 7 * 86400
        labels: { severity: info }
        annotations:
          summary: "The last agreement with {{ $labels.partner }} ends within a week. Run `intertie agreement renew`."
      - alert: IntertieOfferWaiting
        expr: intertie_offers_waiting > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "An offer waits for an admin of {{ $labels.instance }}. See `intertie status`."
