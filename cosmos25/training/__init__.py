"""The trainers' extras. A trainer imports each where its feature is switched on."""
