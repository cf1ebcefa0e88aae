"""What the Cosmos-Predict2.5 scripts draw on. Importing the package itself loads nothing."""
