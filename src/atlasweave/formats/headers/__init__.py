"""What headers say that ITK does not pass on."""
