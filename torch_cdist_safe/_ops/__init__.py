"""The registered ops. Saved torch.export programs store their schemas, which may only gain trailing defaults."""
