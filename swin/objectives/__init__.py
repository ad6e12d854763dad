"""A file for each task: its targets, mixing, loss, metrics, and what a prediction means."""

# MODEL.TASK -> its subclass of `base.Objective`. Named, so that checking a config needs no torch.
OBJECTIVES = {
    "classification": "swin.objectives.classification.Classification",
    "multilabel": "swin.objectives.multilabel.Multilabel",
    "regression": "swin.objectives.regression.Regression",
    "simmim": "swin.objectives.simmim.SimMIM",
}
