"""What the chat protocols share: one request, and one kind of event. A protocol only translates to and from them."""
