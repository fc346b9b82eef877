"""All that knows DeepSpeed's insides. A new release of DeepSpeed changes this folder and no other."""
