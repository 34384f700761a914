# verl's own defaults, cut down to a tiny model on a CPU. Paths are relative to the run's folder.
defaults:
  - ppo_trainer
  - _self_

algorithm:
  adv_estimator: grpo

data:
  train_files: train.parquet
  val_files: val.parquet
  train_batch_size: 8
  max_prompt_length: 16
  max_response_length: 8
  dataloader_num_workers: 0

actor_rollout_ref:
  model:
    path: model
    use_remove_padding: false  # it needs flash attention
    enable_gradient_checkpointing: false
    override_config:
      attn_implementation: sdpa
  actor:
    strategy: fsdp2
    optim:
      lr: 0.01
    ppo_mini_batch_size: 8
    ppo_micro_batch_size_per_gpu: 16
  ref:
    log_prob_micro_batch_size_per_gpu: 16
  rollout:
    name: cpu
    n: 4
    tensor_model_parallel_size: 1
    log_prob_micro_batch_size_per_gpu: 16
    agent:
      num_workers: 1
    engine_kwargs:
      cpu:
        seconds_per_token: 0  # more makes responses slow, as a large model's are

reward:
  num_workers: 1
  custom_reward_function:
    path: pkg://examples.sevens

transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: 1

trainer:
  device: cpu
  n_gpus_per_node: 1
  total_training_steps: 12
  logger: [file]
  val_before_train: false
  default_local_dir: checkpoints

ray_kwargs:
  ray_init:
    address: local
    num_cpus: 16  # Ray only counts these
    num_gpus: ${trainer.n_gpus_per_node}
    include_dashboard: false
    object_store_memory: 200000000

hydra:
  run:
    dir: .
