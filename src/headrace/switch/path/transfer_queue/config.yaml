# The defaults of `init`. Headrace's docs/migration.md says what each setting does here.
metrics:
  enabled: false
  port: 0

controller:
  sampler: SequentialSampler
  polling_mode: false
  zmq_info: null

backend:
  storage_backend: SimpleStorage
  SimpleStorage:
    total_storage_size: null
    num_data_storage_units: 2
    required_node_resource: null
    zmq_info: null
    ssd_offload:
      enabled: false
      path: null
      threshold_bytes: 1048576
      glibc_mmap_threshold_bytes: 1048576
  MooncakeStore:
    auto_init: true
    metadata_server: localhost:50050
    master_server_address: localhost:50051
    local_hostname: ""
    protocol: tcp
    global_segment_size: 4294967296
    local_buffer_size: 1073741824
    device_name: ""
  Yuanrong: {}
  RayStore: null
  Headrace: {}  # any settings of `headrace.serve`
