"""From a Plan to short CUDA files that connect the device library's parts, and the recipe to launch them."""
