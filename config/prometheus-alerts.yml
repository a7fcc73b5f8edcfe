# Alert rules for Prometheus. They expect a job called keepwhile that scrapes /metrics/per-object.
# With /metrics, all work but KeepwhileQueueWithoutConsumers.
groups:
  - name: keepwhile
    rules:
      - alert: KeepwhileDown
        expr: up{job="keepwhile"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or one of its stores is away."

      - alert: KeepwhilePublishersBlocked
        expr: keepwhile_alarms > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A memory or disk alarm on {{ $labels.process }} blocks publishers."

      - alert: KeepwhileTopicFenced
        expr: keepwhile_topics{state="FENCED"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} topics reject publishes. /api/topics?state=FENCED says why."

      - alert: KeepwhileSchedulerMissing
        expr: keepwhile_processes{role="scheduler"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No scheduler runs, so nothing expires and disk space is not returned."

      - alert: KeepwhileMemoryNearAlarm
        expr: rabbitmq_process_resident_memory_bytes{job="keepwhile"} > 0.9 * rabbitmq_resident_memory_limit_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.process }} uses over 90% of the memory at which publishers are blocked."

      - alert: KeepwhileDiskNearAlarm
        expr: rabbitmq_disk_space_available_bytes{job="keepwhile"} < 2 * rabbitmq_disk_space_available_limit_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.process }} has {{ $value | humanize1024 }}B of disk space left."

      - alert: KeepwhilePublishesRejected
        expr: increase(keepwhile_messages_rejected_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Queues reject publishes as {{ $labels.reason }}. /api/rejections names them."

      - alert: KeepwhileMessagesUnroutable
        expr: increase(rabbitmq_global_messages_unroutable_dropped_total{job="keepwhile"}[5m]) > 0
        labels: {severity: info}
        annotations:
          summary: "Messages reach no queue. /api/why?fate=unroutable has their routing keys."

      - alert: KeepwhileQueueWithoutConsumers
        expr: rabbitmq_queue_messages_ready{job="keepwhile"} > 0 and rabbitmq_queue_consumers == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.queue }} in {{ $labels.vhost }} has {{ $value }} messages and no consumer."
