"""Where a model's weights and its optimizer's state lie, and the memory that holds them."""
