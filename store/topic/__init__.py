"""One topic: its lifecycle, its log and its subscriptions. It knows of no other topic."""
