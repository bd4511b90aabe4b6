"""The changes that free memory: what each would cut, how it is made, and how it is put back."""
