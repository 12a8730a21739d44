"""The start-up steps that several commands share."""
