"""The lift, which turns a rule for one array into one for a whole tree."""
