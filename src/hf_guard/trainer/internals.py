"""Every Trainer method that `GuardMixin` overrides, and every private Trainer name that the guards read."""

PUBLIC_METHODS = (
    "train",
    "evaluate",
    "predict",
    "evaluation_loop",
    "training_step",
    "prediction_step",
    "compute_loss",
    "get_batch_samples",
    "create_optimizer",
    "save_model",
    "log",
)

PRIVATE_METHODS = (
    "_inner_training_loop",
    "_wrap_model",
    "_get_num_items_in_batch",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_nested_gather",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
    "_rotate_checkpoints",
    "_load_from_checkpoint",
    "_load_best_model",
    "_load_rng_state",
    "_load_optimizer_and_scheduler",
)
