"""What a user is told about a server under a load: its times, intervals, reasons and notes."""
