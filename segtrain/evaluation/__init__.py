"""COCO scores and what lies behind them."""
