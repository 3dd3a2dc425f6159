"""What creators program against, and the connection that workers share with them."""
