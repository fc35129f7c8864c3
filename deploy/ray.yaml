# version: 1 (Ray's schema has no field for it)
# serve deploy deploy/ray.yaml
# A CUDA pool at / and an Ascend pool at /npu. Neither has run on cards: see docs/scaling.md.
# Start every node with RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING=0 and OMNI_DUPLEX_API_KEY.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000 # leave request_timeout_s unset: it would end sessions too
applications:
  - name: cuda
    route_prefix: /
    import_path: omni_duplex.entrypoints.ray_serve:build_app
    args:
      deploy_config: /etc/omni-duplex/cuda.yaml
      resource: GPU
      max_sessions: 64 # set to what `omni-duplex bench duplex --search` finds on your card
      min_replicas: 2
      max_replicas: 8
  - name: npu
    route_prefix: /npu
    import_path: omni_duplex.entrypoints.ray_serve:build_app
    args:
      deploy_config: /etc/omni-duplex/npu.yaml
      resource: NPU
      min_replicas: 2
      max_replicas: 8
