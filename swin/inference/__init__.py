"""What is done with a trained model: evaluation, prediction, reports and export."""
