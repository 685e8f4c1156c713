"""Vision towers: what a family says about its images, and the ViT that they share."""
