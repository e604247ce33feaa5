"""`chat:`: a deployed bot, which takes a message and answers at once or later."""
