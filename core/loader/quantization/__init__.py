"""Reading how a checkpoint is quantised from its config, before any weight is downloaded."""
