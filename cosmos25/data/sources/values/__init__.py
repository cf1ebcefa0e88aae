"""What a clip brings besides its pixels and captions: numbers, arrays, masks and actions."""
