"""Questions, and the images, masks and letters that go with them."""
