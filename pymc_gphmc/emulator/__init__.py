"""From runs to predictions, as functions of the simulator's inputs. It knows no PyMC model."""
