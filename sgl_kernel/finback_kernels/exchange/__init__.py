"""What passes between ranks: MegaMoE's dispatch and combine, and the small all-reduce."""
