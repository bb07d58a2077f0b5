"""Configurations as ivadomed's users write them."""

SOFTSEG = {
    "command": "train",
    "gpu_ids": [3],
    "path_output": "results",
    "wandb": {"wandb_api_key": "", "project_name": "cord"},
    "loader_parameters": {
        "path_data": ["bids"],
        "target_suffix": ["_lesion-soft"],
        "extensions": [".nii.gz"],
        "contrast_params": {"training_validation": ["T2w"], "testing": ["T2w"], "balance": {}},
        "slice_filter_params": {"filter_empty_mask": False, "filter_empty_input": True},
        "slice_axis": "sagittal",
        "soft_gt": True,
    },
    "split_dataset": {
        "random_seed": 7,
        "split_method": "participant_id",
        "data_testing": {"data_type": "site", "data_value": ["north"]},
        "balance": "pathology",
        "train_fraction": 0.6,
        "test_fraction": 0.1,
    },
    "training_parameters": {
        "batch_size": 3,
        "loss": {"name": "AdapWingLoss", "theta": 0.5},
        "training_time": {"num_epochs": 2, "early_stopping_patience": 9, "early_stopping_epsilon": 0.01},
        "scheduler": {"initial_lr": 5e-4, "lr_scheduler": {"name": "CosineAnnealingLR"}},
        "balance_samples": {"applied": True, "type": "gt"},
        "transfer_learning": {"retrain_model": None, "reset": True},
    },
    "default_model": {"name": "Unet", "depth": 3, "is_2d": False, "final_activation": "relu"},
    "Modified3DUNet": {"applied": True, "length_3D": [8, 16, 16], "stride_3D": [4, 8, 8], "attention": False},
    "transformation": {
        "Resample": {"hspace": 2, "wspace": 1.25, "dspace": 1},
        "RandomAffine": {"degrees": 10, "dataset_type": ["training"]},
        "NormalizeInstance": {},
    },
    "postprocessing": {
        "binarize_prediction": {"thr": 0.4},
        "fill_holes": {},
        "remove_small": {"unit": "vox", "thr": 3},
    },
    "something_new": {"deep": {"deeper": 1}},
}
