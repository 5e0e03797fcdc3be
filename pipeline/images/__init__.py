"""Single images: reading, preprocessing and augmentation."""
