"""The input and output processors that the server and `trunkline.Engine` share."""
