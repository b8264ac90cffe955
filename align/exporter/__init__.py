"""One point of a front as a PEFT adapter or a merged model."""
