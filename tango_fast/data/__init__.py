"""Loading of problems from files, folders and Hugging Face data sets."""
