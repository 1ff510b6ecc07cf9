_base_ = ["loaders.py"]

train_dataloader = dict(batch_size=128, collate_fn=dict(type="caps_plugins.collate_images"))
val_dataloader = dict(train_dataloader, batch_size=256)
test_dataloader = val_dataloader
val_evaluator = [dict(type="Accuracy")]
test_evaluator = val_evaluator
