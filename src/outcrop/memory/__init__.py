"""What a model declares that it needs, the pools that hold it, and the plan of where every byte goes."""
