default_scope = "caps_plugins"
runner_type = "caps_plugins.CapsRunner"
randomness = dict(seed=0)
env_cfg = dict(cudnn_benchmark=True, dist_cfg=dict(backend="nccl"))
tensorboard = False  # True also logs to <work_dir>/tensorboard.

default_hooks = dict(
    model_setup=dict(type="ModelSetupHook"),
    class_matching=dict(type="ClassMatchingHook"),
    runtime_info=dict(type="LossWatchHook"),
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="SafeCheckpointHook", save_best="accuracy"),
    calibration=dict(type="CalibrationHook"),
    seed=dict(type="EpochSeedHook"),
    progress=dict(type="ProgressHook"),
    curves=dict(type="CurvesHook"),
)
val_cfg = dict()
test_cfg = dict()
