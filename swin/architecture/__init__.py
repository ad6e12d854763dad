"""Describes a model, its costs and its partition without torch, so that planning is instant."""
