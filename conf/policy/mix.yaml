name: mix
