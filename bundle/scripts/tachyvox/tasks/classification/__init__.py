"""Classification of whole pictures and volumes, into one class or several."""
