"""The parts that models are made of. All sharding lives here."""
