name: best_of_n
