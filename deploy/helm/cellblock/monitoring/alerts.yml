# Alert rules for Prometheus. They expect each node to be scraped, with the operator's token, in a job named cellblock.
groups:
  - name: cellblock
    rules:
      - alert: CellblockDown
        expr: absent(up{job="cellblock"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Cellblock node answers Prometheus.
          description: Check that the nodes run, and that Prometheus has the operator's token and may connect.
      - alert: CellblockLeaseLost
        expr: cellblock_node_lease_held{job="cellblock"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost its lease, and has stopped its sandboxes."
          description: It has not reached PostgreSQL for longer than lease_s.
      - alert: CellblockStoreUnreachable
        expr: cellblock_cluster_store_up{job="cellblock"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store named {{ $labels.store }}."
          description: Sessions cannot be saved, moved or woken. The node's log has the cause.
      - alert: CellblockStoreSlow
        expr: >-
          histogram_quantile(0.9, sum by (job, le)
          (rate(cellblock_cluster_call_seconds_bucket{job="cellblock", store="database"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One in ten calls to PostgreSQL takes over a quarter of a second.
          description: Starts, wakes and lists are slow. Look at the database's load.
      - alert: CellblockAwakeSessionsLost
        expr: sum by (job) (increase(cellblock_session_takeovers_total{job="cellblock", state="awake"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A node died with sessions awake.
          description: They went on from their last save. Find out why the node ended without a drain.
      - alert: CellblockSessionsCannotBeRestored
        expr: >-
          sum by (job, instance)
          (increase(cellblock_session_moves_total{job="cellblock", reason="cannot_restore"}[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps passing on sessions that it cannot restore."
          description: Its CPU probably lacks features of the machines that saved them.
      - alert: CellblockDrainStuck
        expr: >-
          cellblock_node_draining{job="cellblock"} == 1
          and on (job, instance) sum by (job, instance) (cellblock_sessions{job="cellblock"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been draining for ten minutes, and still has sessions."
          description: Check the object store, and that the other nodes have room.
      - alert: CellblockForwardingFails
        expr: >-
          sum by (job, instance) (rate(cellblock_forwarded_requests_total{job="cellblock", outcome="failed"}[5m]))
          / sum by (job, instance) (rate(cellblock_forwarded_requests_total{job="cellblock"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot pass requests on to other nodes."
          description: Check each node's node_url, and the network between them.
      - alert: CellblockRequestsFail
        expr: >-
          sum by (job) (rate(cellblock_http_requests_total{job="cellblock", status=~"5.."}[5m]))
          / sum by (job) (rate(cellblock_http_requests_total{job="cellblock"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over one request in twenty fails.
          description: The nodes' logs and /readyz say what is failing.
      - alert: CellblockMemoryShort
        expr: >-
          sum by (job) (cellblock_memory_spare_bytes{job="cellblock"})
          / sum by (job) (cellblock_memory_limit_bytes{job="cellblock"}) < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sessions use over nine tenths of the nodes' memory.
          description: Idle sessions are hibernated early, and new ones may be refused. Add nodes.
