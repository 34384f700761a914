"""Pure choosers for the ledger: order, filters, balance and token budgets."""
