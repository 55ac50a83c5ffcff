"""`responses-gateway check`: tries the store and every engine, and says how to fix what is wrong."""
