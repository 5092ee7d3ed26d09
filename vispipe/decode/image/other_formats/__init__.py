"""The formats beyond JPEG, PNG and WebP that need more care than Pillow takes."""
